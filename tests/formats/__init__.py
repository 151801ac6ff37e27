"""What earlier releases stored, a folder for each format version. Those folders are never written again."""
