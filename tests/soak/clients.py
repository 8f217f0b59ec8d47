"""Clients that ask, hang up and talk nonsense, and check every reply."""

import asyncio
import random
import time
from collections import Counter
from contextlib import suppress

import httpx

from tests.end_to_end.replies import ending_of, events_in, said_in
from tests.soak.cases import malformed

_PATIENCE_S = 300
_NUDGE = 3e-5  # of the temperature; batching moves the logits by about 5e-6


class Clients:
    def __init__(self, url, cases):
        self._url, self._cases = url, cases
        self._answers = []
        self.counts, self.faults = Counter(), []

    async def learn_answers(self):
        """From an idle server, one request at a time, with no cache.

        A draw that falls on the border between two tokens is decided by float32's rounding, which varies with the
        batch. Such a case has no one right answer. It shows by changing under a nudge, and is left out.
        """
        offered, self._cases = self._cases, []
        async with self._connect() as http:
            for case in offered:
                quiet = case.body | {"cache_prompt": False}
                temperatures = {quiet["temperature"] * (1 + nudge) for nudge in (-_NUDGE, _NUDGE)}
                answers = {await _ask(http, case.api, quiet | {"temperature": each}) for each in temperatures}
                if len(answers) == 1:
                    self._cases.append(case)
                    self._answers += answers
        self.counts["cases left out for a tie"] = len(offered) - len(self._cases)
        assert len(set(self._answers)) > 0.7 * len(offered), "the answers are too few or alike to prove anything"

    async def run(self, count, seconds):
        """Requests that are open when the time is up are seen to their end."""
        deadline = time.monotonic() + seconds
        await asyncio.gather(*(self._client(random.Random(number), deadline) for number in range(count)))

    def _connect(self):
        # Loading certificates for each of many plain-HTTP clients would take seconds.
        return httpx.AsyncClient(base_url=self._url, timeout=None, trust_env=False, verify=False)

    async def _client(self, rng, deadline):
        async with self._connect() as http:
            while time.monotonic() < deadline:
                (act,) = rng.choices([self._compare, self._hang_up, self._talk_nonsense], [7, 2, 1])
                number = rng.randrange(len(self._cases))
                try:
                    async with asyncio.timeout(_PATIENCE_S):
                        await act(http, number, rng)
                except Exception as error:
                    self.faults.append(f"{act.__name__.strip('_')}, case {number}: {error!r}")

    async def _compare(self, http, number, rng):
        api, body = self._cases[number]
        # Salts multiply the prefixes, so that they outgrow the cache.
        answer = await _ask(http, api, body | {"cache_salt": str(int(rng.expovariate(0.1)))})
        assert answer == self._answers[number], f"{answer!r} is not the quiet run's {self._answers[number]!r}"
        self.counts["answers that match the quiet run"] += 1

    async def _hang_up(self, http, number, rng):
        """While the request is sent, queued, prefilled or decoded."""
        api, body = self._cases[number]
        with suppress(TimeoutError):
            async with asyncio.timeout(10 ** rng.uniform(-3, 1.5)), http.stream("POST", api, json=body) as response:
                events = rng.randint(1, 8)
                async for line in response.aiter_lines():
                    if not (events := events - line.startswith("data: ")):
                        break
        self.counts["disconnects"] += 1

    async def _talk_nonsense(self, http, number, rng):
        case, headers = self._cases[number], {"content-type": "application/json"}
        response = await http.post(case.api, content=malformed(case, rng), headers=headers)
        assert response.status_code == 400 and response.json()["error"]["message"], response.text
        self.counts["malformed bodies refused"] += 1


async def _ask(http, api, body):
    response = await http.post(api, json=body)
    assert response.status_code == 200, response.text
    if not body["stream"]:
        return said_in(response.json())
    events = list(events_in(response.text.split("\n")))
    endings = list(map(ending_of, events))
    assert endings[-1:] == ["done"] and not any(endings[:-1]), f"not exactly one ending: {events[-2:]}"
    if "n" not in body:
        return said_in(events)
    choices = [choice for event in events[:-1] for choice in event["choices"]]  # they interleave by chance
    return said_in(sorted(choices, key=lambda choice: choice["index"]))
