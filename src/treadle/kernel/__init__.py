"""The turn loop and the values that it works on. It opens no file or socket, and imports nothing else of Treadle."""
