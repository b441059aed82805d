"""The whole core over the fake engine, with a toy template that has one token per character."""

import threading

from tests.support.fake_engine import DeviceLostError, FakeEngine, digest, fake_limits
from twinkv_common.engine import Sampling
from twinkv_common.history.conversation import Conversation, Message
from twinkv_common.history.planner import Planner
from twinkv_common.scheduling.job import Finish, Job, Listener
from twinkv_common.scheduling.scheduler import Scheduler
from twinkv_server.disk.records import Records
from twinkv_server.disk.states import States

OPEN, CLOSE = 1, 2
REMINDER = "\n<system-reminder>plan first</system-reminder>"


def encode(text):
    return [ord(character) for character in text]


def decode(tokens):
    return "".join(map(chr, tokens))


class ToyTemplate:
    def render(self, conversation, after=None):
        return [*self._turns(conversation.messages, after), OPEN, ord("a")]

    def render_before(self, conversation, index, after):
        role = conversation.messages[index].role
        return [*self._turns(conversation.messages[:index], after), OPEN, ord(role[0])]

    def unstable_tail(self, conversation):
        return 0

    def _turns(self, messages, after):
        tokens = [] if after is None else [CLOSE]
        for message in messages[0 if after is None else after + 1 :]:
            tokens += [OPEN, *encode(message.role[0] + message.text), CLOSE]
        return tokens


class Turn(Listener):
    """One request. As a listener it checks every sample against a cold run."""

    def __init__(self, core, conversation, max_tokens, stop_after):
        self.core, self.conversation, self.stop_after = core, conversation, stop_after
        self.plan = self.last = core.planner.plan_chat(conversation, ToyTemplate(), max_tokens)
        self.tokens = self.plan.prompt.tokens
        self.job = Job(self.plan.prompt, Sampling(), max_tokens, self, {CLOSE})
        self.finish = self.reply = self.reuse = None

    @property
    def context(self):
        return decode(self.tokens)

    def prefilled(self, done, total):
        assert done <= total

    def shifted(self):
        plan = self.core.planner.shift(self.last, self.job.reply)
        self.last = plan or self.last
        return plan and plan.prompt

    def sampled(self, sample):
        cold = digest(self.job.prompt.tokens + self.job.reply[:-1])
        assert sample.logits == (cold, cold), "wrong state"
        return len(self.job.reply) != self.stop_after

    def finished(self, finish):
        assert self.finish is None
        self.finish, sampled = finish, self.job.reply
        if finish in (Finish.CANCELLED, Finish.FAILED):
            return len(sampled)
        # A stop string covers the last three tokens.
        kept = sampled[: {Finish.END_OF_TURN: -1, Finish.STOPPED: -3}.get(finish)]
        self.reply, epoch = Message("assistant", decode(kept)), self.core.scheduler.epoch
        fed = min(len(kept), len(sampled) - 1)
        self.core.planner.record(self.last, self.reply, kept, fed, epoch)
        for job in self.core.planner.anticipate(self.last, self.reply, kept) * self.core.pauses:
            self.core.scheduler.submit(job)
        self.reuse = self.core.planner.report(self.plan, self.last, self.job, epoch)
        return len(kept)


class Core:
    def __init__(
        self,
        recurrent,
        history="live",
        engine=FakeEngine,
        reply_length=6,
        shift="off",
        folder=None,
        **limits,
    ):
        self.pauses = True  # whether the server gets time for idle work
        self.limits = fake_limits(recurrent, **limits)
        self.engine = engine(
            self.limits,
            lambda state, lane: CLOSE if lane.drawn == reply_length else 97 + state % 26,
        )
        self.folder, self.states = folder, folder and States(folder, 8, 8)
        self.scheduler = Scheduler(self.engine, self.limits, self.states)
        self.planner = Planner(self.limits, history, shift=shift, store=folder and Records(folder))

    def save(self):
        list(self.scheduler.saving())
        written = threading.Event()
        self.folder.later(written.set)
        assert written.wait(30)

    def submit(self, *messages, max_tokens=1000, stop_after=None, **owner):
        turn = Turn(self, Conversation(messages, **owner), max_tokens, stop_after)
        self.scheduler.submit(turn.job)
        return turn

    def tick(self):
        try:
            self.scheduler.tick()
        except DeviceLostError:
            self.scheduler.recover()

    def drain(self):
        for _ in range(20_000):
            if not self.scheduler.busy:
                return
            self.tick()
        raise AssertionError("the scheduler makes no progress")

    def ask(self, *messages, **options):
        turn = self.submit(*messages, **options)
        self.drain()
        return turn


def user(text):
    return Message("user", text)


def system(text):
    return Message("system", text)
