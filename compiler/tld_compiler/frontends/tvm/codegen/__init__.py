"""Makes the code that tld compiles itself compute what TVM's own build would."""
