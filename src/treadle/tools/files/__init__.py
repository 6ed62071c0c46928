"""What the file tools share: matching, patches, safe writing and search."""
