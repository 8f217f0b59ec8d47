"""Makes a call of an invoke, whichever closers are missing, misspelt or spare.

Openers say what a call holds, so closers matter only for where a value ends. The difficulty is that nothing is
escaped: a tag in a value may be the model's next one, or quoted. Where a well-formed reading exists, it wins.
"""

import re
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass

from ktlite.family.chat.calls import SPARE_CLOSER, Call, Markup
from ktlite.family.chat.reply import CALL_TOKEN
from ktlite.family.chat.tagged.layout import Layout
from ktlite.family.chat.tagged.tags import TagFormat
from ktlite.family.chat.values import read_value

_ELEMENT = re.compile(r"<(/?)([\w:-]*+)(?=[\s>=])")


@dataclass(frozen=True)
class Invoke:
    call: Call | None  # None if it is broken
    stop: int  # the index of the first tag that is not its own
    end: int  # in the text
    has_closer: bool  # of any kind, at its end


class InvokeReader:
    def __init__(self, tag_format: TagFormat, markup: Markup, layout: Layout) -> None:
        self._format = tag_format
        self._markup = markup
        self._layout = layout
        self._tags = layout.tags
        self._text = layout.text
        # A grammar rules from the first block on, where it leaves no doubt about a value that no mark ends.
        self._exact_from = len(self._tags)
        if markup.constrained and not tag_format.mark:
            blocks = (index for index, tag in enumerate(self._tags) if tag.opens("block") and tag.exact)
            self._exact_from = next(blocks, len(self._tags))

    def read(self, first: int) -> Invoke:
        """The closers of its block are left to the caller."""
        opening = self._tags[first]
        call = Call(opening.attributes.get("name", ""), {})
        if opening.self_closing:
            call.repairs.add("self_closing_invoke")
            return Invoke(call if call.name else None, first + 1, opening.end, has_closer=True)
        intact = bool(call.name)
        closers = self._layout.run_after(first)
        value_closers = 0  # how many at the start of `closers` are a parameter's
        prose_follows = self._layout.prose_after[closers.stop - 1]
        while not prose_follows and closers.stop < len(self._tags) and self._tags[closers.stop].opens("parameter"):
            parameter = closers.stop
            if spare := closers[value_closers:]:
                is_declared = self._tags[parameter].attributes.get("name") in self._markup.schema(call.name).names
                if not is_declared and any(self._tags[index].level == "invoke" for index in spare):
                    break  # it may be another call's, whose opener is mangled
                call.repairs.add("misplaced_closer")
            closers = self._without_own_elements(parameter, self._closers_of_value(parameter, call))
            value_closers = 1 if self._closes_value(closers) else 0
            intact = self._add_parameter(call, parameter, closers) and intact
            prose_follows = bool(closers) and self._layout.prose_after[closers[-1]]
        if not self._check_ending(call, closers[value_closers:], prose_follows):
            intact = False
        stop = next((index for index in closers if self._tags[index].level == "block"), closers.stop)
        end = self._tags[stop - 1].end if prose_follows and stop == closers.stop else self._layout.start(stop)
        return Invoke(call if intact else None, stop, end, bool(closers))

    def _check_ending(self, call: Call, closers: range, prose_follows: bool) -> bool:
        """Whether the call has ended. `closers` follow its last parameter."""
        own = [self._tags[index] for index in closers if self._tags[index].level != "block"]
        if not own:
            call.repairs.add("unclosed_invoke")
        elif not own[0].closes("invoke"):
            call.repairs.add("misspelt_closer")
        elif len(own) > 1 and not self._markup.cut_off:
            call.repairs.add(SPARE_CLOSER)
        if not prose_follows:
            return bool(closers or call.arguments) or closers.stop < len(self._tags)
        if self._markup.cut_off:  # the closers and the prose may both be part of a value
            return any(self._tags[index].closes("block") for index in closers)
        return bool(closers)

    def _closers_of_value(self, parameter: int, call: Call) -> range:
        """The run that ends the value. It is empty if the next opener or the end of the text does."""
        if parameter > self._exact_from:
            return self._closers_by_grammar(parameter)
        layout = self._layout
        paired = layout.closer_of.get(parameter, parameter)
        index = self._well_formed_end(parameter) or parameter + 1
        while index < len(self._tags):
            run = layout.run_from(index)
            is_exact = any(self._tags[each].closes("parameter") for each in run)
            if run and layout.prose_after[run[-1]]:
                # Closers in the middle of a value are quoted, if there is a better one to come.
                later = paired if paired >= run.stop else layout.value_closer_ahead[run.stop]
                if later is None and (is_exact or self._is_surely_markup(run)):
                    return self._without_quoted(run)
                index = later or run.stop
            elif is_exact or run.stop == len(self._tags):
                return self._without_quoted(run)
            elif paired > run.stop and not self._is_spare(paired, run.stop, parameter, call):
                index = paired
            elif self._markup.cut_off:
                break  # what follows may be quoted in a value that never got to close
            elif self._ends_value(run.stop, parameter, call):
                return run
            else:
                index = run.stop + 1
        return range(len(self._tags), len(self._tags))

    def _well_formed_end(self, parameter: int) -> int | None:
        """Where the run with the value's exact closer starts, if the call goes on from it as it should.

        No other parameter opens before it, so it can be no other's. Whatever precedes it is quoted, balanced or not.
        """
        layout = self._layout
        for index in range(parameter + 1, len(self._tags)):
            tag = self._tags[index]
            if tag.opens("parameter"):
                return None
            if tag.closes("parameter") and not layout.prose_after[index]:
                following = layout.next_to(index)
                if following is None or not (following.opens("parameter") or following.closes("invoke")):
                    return None
                while layout.follows_closer(index):
                    index -= 1
                return index
        return None

    def _closers_by_grammar(self, parameter: int) -> range:
        padding = len(self._format.padding)
        ending = self._text.find(self._format.value_ending, self._tags[parameter].end + padding)
        if ending < 0:
            return range(len(self._tags), len(self._tags))
        return self._layout.run_from(bisect_left(self._tags, ending + padding, key=lambda tag: tag.start))

    def _without_quoted(self, run: range) -> range:
        """Closers before the exact one are the value's last words, unless they look like slips of their own."""
        exact = next((index for index in run if self._tags[index].closes("parameter")), run.start)
        following = self._layout.next_to(exact)
        is_well_formed = following is not None and (following.opens("parameter") or following.closes("invoke"))
        for index in range(run.start, exact):
            tag = self._tags[index]
            was_corrected = not tag.exact and self._layout.starts_line(index + 1)
            if tag.marked and (was_corrected or not is_well_formed):
                return range(index, run.stop)
        return range(exact, run.stop)

    def _without_own_elements(self, parameter: int, closers: range) -> range:
        """A closer stays in the value if it closes an element that the value opened, as in an XML file."""
        if not closers or self._tags[closers[0]].marked:
            return closers
        unclosed = _unclosed_elements(self._text[self._tags[parameter].end : self._tags[closers[0]].start])
        for index in closers:
            tag = self._tags[index]
            name = self._text[tag.start + 2 : tag.end - 1]
            following = self._layout.next_to(index)
            is_needed = tag.closes("parameter") and not (following and following.closes("parameter"))
            if tag.marked or unclosed[name] <= 0 or is_needed or self._layout.prose_after[index]:
                return range(index, closers.stop)
            unclosed[name] -= 1
        return range(closers.stop, closers.stop)

    def _is_surely_markup(self, run: range) -> bool:
        return any(self._tags[index].marked or self._tags[index].level in ("invoke", "block") for index in run)

    def _ends_value(self, opener: int, parameter: int, call: Call) -> bool:
        """Whether an opener inside a value is the model's next tag, and not one that the value quotes."""
        layout = self._layout
        tag = self._tags[opener]
        if layout.follows_closer(opener):
            return True
        if tag.level != "parameter":
            following = layout.next_to(opener)
            is_alone = layout.prose_after[opener] or (following is not None and following.closes("parameter"))
            return layout.starts_line(opener) and not is_alone
        name = tag.attributes.get("name")
        if name in call.arguments or name == self._tags[parameter].attributes.get("name"):
            return False
        declared = self._markup.schema(call.name).names
        return name in declared if declared else layout.starts_line(opener)

    def _is_spare(self, closer: int, opener: int, parameter: int, call: Call) -> bool:
        """Whether what seems to be the value's closer only doubles a later one, so that `opener` is not quoted."""
        layout = self._layout
        if not layout.follows_closer(closer):
            return False
        if layout.follows_closer(opener):
            return True
        name = self._tags[opener].attributes.get("name")
        following = layout.next_to(closer)
        if not self._tags[opener].opens("parameter") or (following and following.attributes.get("name") == name):
            return False
        is_expected = layout.starts_line(opener) or name in self._markup.schema(call.name).required
        return is_expected and self._ends_value(opener, parameter, call)

    def _closes_value(self, closers: range) -> bool:
        """Whether the first of the closers after a value is meant as the parameter's own."""
        if not closers or self._tags[closers[0]].level == "block":
            return False
        level = self._tags[closers[0]].level
        starts_line = self._layout.starts_line(closers[0])
        if level == "parameter" or (level is None and not starts_line):
            return True
        if level == "invoke" and starts_line:
            return False
        # Otherwise only if there are enough closers for the invoke and the block as well.
        inner = [index for index in closers if self._tags[index].level != "block"]
        return len(inner) >= self._levels_ended(inner[-1] + 1)

    def _levels_ended(self, index: int) -> int:
        """How many closers a value needs before this tag, or before the end of the text."""
        if index == len(self._tags) or self._tags[index].opens("block"):
            return 3
        if self._tags[index].opens("invoke") or self._tags[index].level == "block":
            return 2
        return 1

    def _add_parameter(self, call: Call, index: int, closers: range) -> bool:
        tag = self._tags[index]
        name = tag.attributes.get("name")
        if name is None or name in call.arguments or tag.self_closing:
            return False
        text = self._text[tag.end : self._layout.start(closers.start)].removeprefix(self._format.padding)
        if closers and self._tags[closers[0]].closes("parameter"):
            text = text.removesuffix(self._format.padding)
        elif (repaired := self._repair_value(call, name, text, closers)) is not None:
            text = repaired
        else:
            return False
        is_string = None
        if self._format.has_string_attribute:
            is_string = tag.attributes.get("string") != "false"
        types = self._markup.schema(call.name).member(name).types
        call.arguments[name], retyped = read_value(text.replace(CALL_TOKEN, self._format.mark), types, is_string)
        if retyped or (is_string and tag.attributes.get("string") != "true"):
            call.repairs.add("value_type")
        return True

    def _repair_value(self, call: Call, name: str, text: str, closers: range) -> str | None:
        """The text of a value that lacks its exact closer. None if that would be a guess."""
        if CALL_TOKEN in text:
            return None  # most likely a tag that is mangled beyond recognition
        if closers.start == len(self._tags) and not text.endswith("\n"):
            return None  # the reply stopped in mid-line
        if self._closes_value(closers):
            call.repairs.add("misspelt_closer")
            return text.removesuffix(self._format.padding)
        call.repairs.add("unclosed_parameter")
        for _ in range(self._levels_ended(closers.start)):
            text = text.removesuffix("\n")  # each closer would have ended a line
        if text.endswith(f"</{name}>") and _unclosed_elements(text)[name] < 0:
            return text.removesuffix(f"</{name}>").removesuffix(self._format.padding)
        return text


def _unclosed_elements(text: str) -> Counter[str]:
    """For each name, how many more openers than closers an XML text has."""
    counts: Counter[str] = Counter()
    for slash, name in _ELEMENT.findall(text):
        counts[name] += -1 if slash else 1
    return counts
