"""What tld keeps on disk."""
