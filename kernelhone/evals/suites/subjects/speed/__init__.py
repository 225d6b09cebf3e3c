"""The workloads of `kernelhone eval speed`, and what measures them. All of it runs in processes of its own.

`operation.py`, `drive.py` and one module of workloads are copied into each scratch repository, so they import nothing
of kernelhone's. In such a module every public function is a workload, and its docstring is its title.
"""
