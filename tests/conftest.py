import os
import signal

# For tensor parallelism on a CPU. Everything else runs on the first.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")

# Under nohup or in the background, the processes that tests start would ignore these signals too.
# A handler is not inherited.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
