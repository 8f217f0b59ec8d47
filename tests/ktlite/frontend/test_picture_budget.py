import asyncio

from ktlite.frontend.picture_budget import PictureBudget


def test_requests_wait_in_order_and_text_never_waits():
    async def play():
        budget = PictureBudget(10)
        running = set()

        async def request(name, size):
            async with budget.hold(size):
                running.add(name)
                await asyncio.Future()

        sizes = {"first": 6, "dropped": 5, "too large": 20, "small": 1, "text": 0}
        tasks = {name: asyncio.create_task(request(name, size)) for name, size in sizes.items()}
        history = []
        for ending in ("dropped", "first", "too large", "small", "text"):
            for _ in range(9):
                await asyncio.sleep(0)
            history.append(running.copy())
            tasks[ending].cancel()
            running.discard(ending)
        return history

    expected = [{"first", "text"}, {"first", "text"}, {"too large", "text"}, {"small", "text"}, {"text"}]
    assert asyncio.run(play()) == expected
