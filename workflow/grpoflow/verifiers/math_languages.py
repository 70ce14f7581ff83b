"""Rewrites an answer in any language into the ASCII that the rest of the math verifier reads.

Digits and Han numerals come from Unicode's tables, and the words for scales and for "or" from CLDR's.
"""

import functools
import unicodedata
import zlib
from decimal import Context, Decimal
from typing import Any

import regex

from grpoflow.verifiers.math_notation import SCALES

_LANGUAGES = "ar bn de el es fa fr he hi id it ja ko nl pl pt ru sw te th tr uk vi zh"
#: These languages' abbreviations, such as "Mio.", are no units or English words.
_ABBREVIATING = ("de", "pl", "ru", "uk")
_EXACT = Context(prec=2000)
_PUNCTUATION = str.maketrans(
    {
        **dict.fromkeys("\u3002\u0964\u06d4", ". "),
        **dict.fromkeys("\uff0c\u3001\u060c", ", "),
        **{"\u066b": ".", "\u066c": ",", "\u066a": "%", "\u200e": "", "\u200f": ""},
    }
)
_HAN_DIGITS = "\u3007\u96f6\u4e00\u4e8c\u4e24\u5169\u4e09\u56db\u4e94\u516d\u4e03\u516b\u4e5d"
# A thousand before metre, gram, watt and the like is the prefix kilo.
_HAN_SCALE = "(?:[\u5341\u767e\u4e07\u842c\u4ebf\u5104]|\u5343(?![\u7c73\u514b\u74e6\u5361\u7126\u4f0f\u5e15]))"
_NUMBER = r"[0-9]{1,3}(?:,[0-9]{3})++(?![0-9])|[0-9]{1,30}+(?:[.,][0-9]{1,30}+)?"
_MIXED = regex.compile(rf"(?<![0-9.,])(?:(?:{_NUMBER}) ?(?:\\text\{{ ?)?{_HAN_SCALE}{{1,3}}+\}}?){{1,8}}+[0-9]{{0,8}}+")
_SPELLED = regex.compile(rf"(?:[{_HAN_DIGITS}]|{_HAN_SCALE}){{1,30}}")
_PART = regex.compile(rf"{_NUMBER}|\p{{Han}}")
_FRACTION = regex.compile("(\u767e|[0-9]{1,9}) ?\u5206[\u4e4b\u306e] ?([0-9.]{1,12})")
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Hangul}\u30fc]"
#: A lone Greek letter is a variable, and letters such as those of a superscript are notation.
_FOREIGN = regex.compile(
    r"(?V1)[[\p{L}\p{M}]--[\p{Latin}\p{Greek}\p{Common}\p{Inherited}]][[\p{L}\p{M}]--[\p{Latin}\p{Greek}]]*+"
    r"|\p{Greek}{3,}+|(?<![\p{L}\\])(?=[A-Za-z]*+[\u00c0-\u024f\u1e00-\u1eff--\u00d7\u00f7])[\p{Latin}--\p{Lm}\u00aa\u00ba]++"
)
#: CLDR has no words for a negative number, or for announcing an answer.
_MINUS = regex.compile(r"(?i)(?<![0-9] ?)(?:负|負|マイナス|마이너스|ติดลบ|минус|\bmoins|\bmenos) ?(?=[0-9])")
_ANNOUNCED = regex.compile(
    r"(?i)(?:答案[是为為]?|答えは?|정답은?|คำตอบคือ|\b(?:ответ|उत्तर|উত্তর|antwort|réponse|respuesta|resposta|jibu))"
    r"[ :*]{0,4}(?=-?[0-9])"
)


def in_ascii(text: str) -> str:
    """A word of another script becomes a made-up ASCII one, so that it counts as prose or a unit as English does."""
    if not text.isascii():
        text = regex.sub(r"\p{Nd}", lambda digit: str(unicodedata.decimal(digit[0], 0)), text.translate(_PUNCTUATION))
        text = regex.sub("[\uff01-\uff5e]", lambda wide: unicodedata.normalize("NFKC", wide[0]), text)
        text = _MIXED.sub(_han_number, unicodedata.normalize("NFC", text))
        text = _FRACTION.sub(lambda found: f"{found[2]}{f'/{found[1]}' if found[1].isdigit() else '%'}", text)
    if regex.search(r"[0-9] ?(?:\\text\{ ?)?\p{L}{2}|\p{L}{2} ?[0-9]|[^\0-~]", text):
        scaled, either = _patterns()
        text = _ANNOUNCED.sub(" Answer: ", _MINUS.sub("-", either.sub(" or ", scaled.sub(_scaled, text))))
    return text if text.isascii() else _FOREIGN.sub(_made_up, text)


def with_digits(answer: str) -> str:
    """An answer that is only a Han numeral, in digits. In a sentence such characters are also parts of words."""
    found = _SPELLED.fullmatch(answer.removeprefix("\\text{").removesuffix("}").strip())
    return _han_number(found) if found else answer


def _value(number: str) -> Decimal:
    is_grouped = regex.fullmatch(r"[1-9][0-9]{0,2}(?:,[0-9]{3})+", number)
    return Decimal(number.replace(",", "" if is_grouped else "."))


def _han_number(found: Any) -> str:
    """Each scale multiplies the smaller terms before it."""
    terms: list[Decimal] = []
    for part in _PART.findall(found[0]):
        value = _value(part) if part.isascii() else Decimal(int(unicodedata.numeric(part, 2)))
        if part.isascii() or value < 10:
            terms.append(value)
            continue
        smaller = [terms.pop()] if terms and (terms[-1] < value or len(terms) == 1) else []
        while terms and terms[-1] < value:
            smaller.append(terms.pop())
        terms.append(_EXACT.multiply(sum(smaller) or 1, value))
    opened = found[0].count("{") - found[0].count("}")
    return f"{sum(terms, Decimal(0)).normalize(_EXACT):f}" + ("\\text{" if opened > 0 else "}" * -opened)


@functools.cache
def _words() -> tuple[dict[str, int], set[str], set[str]]:
    """Each scale's factor, the scales that stand before their number, and the words for "or"."""
    from babel import Locale

    factors, leading, either = dict[str, int](), set(), set()
    for language in _LANGUAGES.split():
        locale = Locale(language)
        either.add(locale.list_patterns["or"]["2"].format("", "").strip())
        widths = ("long", "short") if language in _ABBREVIATING else ("long",)
        for form in (form for width in widths for form in locale.compact_decimal_formats[width].values()):
            for size, pattern in ((size, own.pattern.partition(";")[0].strip("\u200f")) for size, own in form.items()):
                word = unicodedata.normalize("NFC", pattern.strip("0 \xa0'.")).casefold()
                if pattern.count("0") == 1 and word and word.removesuffix("s") not in SCALES:
                    factors[word] = int(size)
                    leading |= set() if pattern.startswith("0") else {word}
    return factors, leading, either - {"of"}


@functools.cache
def _patterns() -> tuple[Any, Any]:
    factors, leading, either = _words()

    def any_of(words: Any) -> str:
        return "|".join(map(regex.escape, sorted(words, key=len, reverse=True)))

    scale = rf"(?P<scale>{any_of(factors)})(?:(?<={_UNSPACED})|(?![\p{{L}}\p{{M}}]))"
    after = rf"(?<![0-9A-Za-z.,^])(?P<number>{_NUMBER})(?:[ \xa0~]|\\[ ,;])?(?P<text>\\(?:text|mathrm)\{{ ?)?{scale}"
    before = rf"\b(?P<scale>{any_of(leading)}) (?P<number>{_NUMBER})"
    between = rf"(?<=[0-9])(?: | ?(?=[^\0-~]))(?:{any_of(either)}) ?(?=-?[0-9])"
    return regex.compile(f"(?i){after}|{before}"), regex.compile(between)


def _scaled(found: Any) -> str:
    value = _EXACT.multiply(_value(found["number"]), _words()[0][found["scale"].casefold()])
    return f"{value.normalize(_EXACT):f}{found['text'] or ' '}"


def _made_up(word: Any) -> str:
    number = zlib.crc32(word[0].casefold().encode())
    return " zu" + "".join("bcdfghjklmnpqrtv"[number >> shift & 15] for shift in range(0, 32, 4)) + " "
