from ktlite.server.backend import Finish, Timing, Usage
from ktlite.server.traffic import Tally, Traffic


def reply(queue_s, cached):
    usage = Usage(prompt_tokens=100, cached_tokens=cached, completion_tokens=11)
    return Tally.of_reply(Finish(reason="stop", usage=usage, timing=Timing(queue_s=queue_s)), queue_s + 1)


def test_the_last_minutes_forget_what_the_total_keeps():
    now = 0
    traffic = Traffic(lambda: now)
    traffic.add(reply(9, cached=0))
    for now in range(100, 400):  # noqa: B007
        traffic.add(reply(2, cached=60))
    recent, total = traffic.recent, traffic.total
    assert (recent.replies, recent.prefix_hits, recent.queue_s, recent.longest_first_token_s) == (300, 300, 600, 3)
    assert (total.replies, total.prefix_hits, total.longest_queue_s, total.prefilled_tokens) == (301, 300, 9, 12100)
    now = 800
    assert traffic.recent == Tally()
