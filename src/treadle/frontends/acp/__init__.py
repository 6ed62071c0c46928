"""`treadle acp`: version 1 of the Agent Client Protocol, as a translation over the public library."""
