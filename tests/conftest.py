import os
import signal

# For tensor parallelism on a CPU. Everything else runs on the first.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")

# Under nohup, the servers that tests start would ignore SIGHUP too. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)
