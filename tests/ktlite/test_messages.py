from ktlite.messages import Abort, Generate, Picture, Span, from_frames, to_frames


def test_pixels_are_never_copied():
    pixels = [bytes([level]) * 30_000 for level in (1, 2)]
    pictures = [Picture(width=100, height=100, pixels=memoryview(each)) for each in pixels]
    spans = [Span(start=start, length=1, digest=b"d", picture=picture) for start, picture in enumerate(pictures)]
    request = Generate(id="a", prompt=[5, 5], spans=spans, max_tokens=1)
    frames = [memoryview(frame) for frame in to_frames(request)]
    received = from_frames(frames)
    assert received == request and len(frames[0]) < 1000
    assert all(span.picture.pixels.obj is sent for span, sent in zip(received.spans, pixels, strict=True))
    assert from_frames(to_frames(Abort("a"))) == Abort("a")
