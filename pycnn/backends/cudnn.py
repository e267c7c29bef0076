"""The flags that scripts set for cuDNN. None has an effect: pycnn always tunes, and repeats."""

enabled, benchmark, deterministic, allow_tf32 = True, False, False, False
