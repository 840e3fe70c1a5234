"""Run a command so that it cannot change the user's files, with the help of the Linux kernel.

It guards against a script that means well, and is no defence against any other. The supervisor
imports this package on its own, without mxinit, since only a process with a single thread can
enter a user namespace. So it uses the standard library alone.
"""
