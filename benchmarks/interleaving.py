"""How long a running stream and a short request wait while another request's 32K prompt is prefilled.

python -m benchmarks.interleaving http://127.0.0.1:8000
"""

import json
import random
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise


def stamps(url: str, prompt: int, new: int, delay: float) -> list[float]:
    """When the request was sent, and when each of its tokens came."""
    first = random.randrange(10, 60000)
    body = {"prompt": list(range(first, first + prompt)), "max_tokens": new, "temperature": 0}
    body |= {"stream": True, "ignore_eos": True}
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    time.sleep(delay)
    sent = time.perf_counter()
    with urllib.request.urlopen(request, timeout=600) as response:
        return [sent, *(time.perf_counter() for line in response if line.startswith(b"data: {"))]


def main(url: str) -> None:
    with ThreadPoolExecutor(3) as clients:
        jobs = [clients.submit(stamps, url, *case) for case in ((64, 600, 0), (32768, 1, 0.4), (64, 1, 0.7))]
    stream, long, short = (job.result() for job in jobs)
    print(f"the long prompt's first token: {long[1] - long[0]:.2f} s; the stream outlasted it: {stream[-1] > long[1]}")
    print(f"the stream's longest wait: {max(later - earlier for earlier, later in pairwise(stream[1:])):.2f} s")
    print(f"the short request's first token: {short[1] - short[0]:.2f} s")


if __name__ == "__main__":
    main(sys.argv[1].rstrip("/"))
