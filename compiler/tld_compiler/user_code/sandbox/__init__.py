"""Observes what user code reads, and keeps it from changing anything outside its scratch folder.

This guards against accidents, and not against attackers. There are five layers, because machines
differ in what they offer. `test_each_layer_is_needed` shows what is lost without each one.

mirror     Lets Python's writes succeed, in a scratch copy. The other layers can only refuse them,
           and a script that saves a file and loads it again would stop there.
observer   Sees each system call through seccomp's listener. It alone notes what native code reads,
           and notes a refusal of native code as pretence. Not every Linux offers a listener.
landlock   Refuses writes by their path, also without the observer. So a compile callback can still
           run a compiler that writes to the scratch folder.
seccomp    Without the observer, refuses the network and changes of mode, which Landlock allows.
           Without Landlock too, it refuses every native write, since it cannot see paths.
audit      Refuses at Python's level, with a message that says why. On a machine with none of the
           three above, it alone stops what bypasses the mirror, such as `os.truncate`.

`guards` probes the machine and applies the operating system's layers. `observation` starts the
observers, `syscalls` has the table of calls, and `unobserved` is tld's own way past all of them.
"""
