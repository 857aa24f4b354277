"""All that runs inside a compiler's process. Private to tld."""
