from tld._cli import main

main(prog_name="tld")
