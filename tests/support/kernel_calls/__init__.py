"""Each module's `call_*` functions launch some kernels once in every form that is compiled."""
