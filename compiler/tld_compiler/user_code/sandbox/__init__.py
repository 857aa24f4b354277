"""What the operating system does about user code: it shows what that reads, and refuses harm.

All of it guards against accidents, and none against attackers.
"""
