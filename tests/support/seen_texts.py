"""Escaped and coloured texts, and what a person reads in them. The server and the console must agree."""

import html
import json
from urllib.parse import quote

LOG = r"[INFO] wrote C:\temp\report7.txt"
FILLER = "word " * 500

# A query, a text, and the part of the text that is marked.
FOUND = [
    ("report7", LOG, "report7"),
    (r"C:\temp\report7.txt", LOG, r"C:\temp\report7.txt"),
    (r"C:\temp\report7.txt", repr([LOG]), r"C:\\temp\\report7.txt"),
    ("report7", r'{"path": "C:\temp\report7.txt"}', "report7"),
    ("report7", json.dumps({"out": json.dumps([LOG])}), "report7"),
    ("frac", r"[1] is \frac{a}{b}", "frac"),
    ("FAILED", "\x1b[31mFAILED\x1b[0m test_a", "FAILED"),
    ("\x1b[31mFAILED", "it FAILED", "FAILED"),
    (
        '"1 failed"',
        "\x1b[1;38;5;196m1\x1b(B\x1b[m \x1b[38:2:1:2:3mfailed",
        "1\x1b(B\x1b[m \x1b[38:2:1:2:3mfailed",
    ),
    ("foobar", "\x1b[01;31m\x1b[Kfoo\x1b[m\x1b[Kbar", "foo\x1b[m\x1b[Kbar"),
    ("done", "50%\x1b[2K\x1b[1Gdone", "done"),
    ("done", "working\x1b[1Adone", "done"),
    ("manual", "\x1b]8;;file:///a\x1b\\manual\x1b]8;;\x07", "manual"),
    ("name", "N\bNA\bAM\bME\bE", "N\bNA\bAM\bME\bE"[2:]),
    ("FAILED", json.dumps({"out": "\x1b[31mFAILED"}), "FAILED"),
    ("FAILED", "got " + repr("\x1b[31mFAILED"), "FAILED"),
    ("FAILED", r"echo '\033[31mFAILED'", "FAILED"),
    ("FAILED", r"echo '\e[31mFAILED'", "FAILED"),
    ("FAILED", "pasted [1;31mFAILED[0m", "FAILED"),
    ("line", "Result: " + json.dumps("one\nline"), "line"),
    ("line", r"Option A:\nline\ntwo", "line"),
    ('"one line"', json.dumps(json.dumps(json.dumps({"a": "one\nline"}))), r"one\\\\nline"),
    ("北京", "Result: " + json.dumps("在北京"), r"\u5317\u4eac"),
    ("北京", repr("北京".encode()), r"\xe5\x8c\x97\xe4\xba\xac"),
    ("北京", r'modified: "\345\214\227\344\272\254.txt"', r"\345\214\227\344\272\254"),
    ("cafe", ascii("café"), r"caf\xe9"),
    ("🎉", ascii("🎉"), r"\U0001f389"),
    ("🎉", json.dumps("🎉"), r"\ud83c\udf89"),
    ("🎉", r"\u{1f389}", r"\u{1f389}"),
    ("don't", repr('"don\'t"'), r"don\'t"),
    ("user_42", r"**user\_42**", r"user\_42"),
    ("report", "https://x.io/my%20report", "report"),
    ("cafe", "?q=caf%C3%A9", "caf%C3%A9"),
    ("cafe", "<p>caf&eacute;</p>", "caf&eacute;"),
    ("don't", "don&#39;t", "don&#39;t"),
    ('"word one line word"', rf"{FILLER}one\nline {FILLER}", r"word one\nline word"),
    ("C++", "I write C++.", "C++"),
    ("(c++)?", "in C++17", "C++"),
    ("C++", "用C++写", "C++"),
    ("C/C++", "C/C++ code", "C/C++"),
    ("C", "I write C++", "C"),
    ("C#", "vitamin C, or C#?", "C#"),
    ("A+", "an A+ grade", "A+"),
    (".NET", "a net for .NET 8", ".NET"),
    (".NET", "ASP.NET", ".NET"),
    ('"C# on .NET"', "C# on .NET", "C# on .NET"),
    ("...net", "a net", "net"),
]
NOT_FOUND = [
    ("eport7", LOG),
    ("31mFAILED", "\x1b[31mFAILED"),
    ("0m", "ok \x1b[0m"),
    ("ord", rf"{FILLER}\n {FILLER}"),
    ("wor", rf"{FILLER}\n {FILLER}"),
    ('"one two"', rf"\none {FILLER}{FILLER} two\n"),
    ("C++", "vitamin C"),
    ("C++", "C# and C+ and ObjC++"),
    ("C+", "C++"),
    ("C#", "C, C++ and main.c#top"),
    ("F#", "an F grade"),
    ("g++", "5 g of salt"),
    ("A+", "a+b is a sum"),
    ('"in C++"', "rich in C"),
    (".NET", "the net. Net income"),
    (".env", "env vars in .envrc"),
]

_WORDS = [
    "report7",
    "temp",
    "new",
    "bin",
    "file",
    "user",
    "x41",
    "u00e9",
    "alpha",
    "e",
    "033",
    "naïve",
    "Ωmega",
    "北京",
    "🎉",
    "FAILED",
    "m",
    "amp",
    "C++",
    "C#",
]
_GAPS = " ", "\n", "\t", "\r\n", "\\", ", ", ' "', "' ", "/", "\xa0", " & ", " <"
_COLOURS = "\x1b[31m", "\x1b[0m", "\x1b[1;38;5;9m", "\x1b[K"
_WRAPPINGS = [
    json.dumps,
    lambda text: json.dumps({"out": [text]}, ensure_ascii=False),
    lambda text: f"[INFO] got {text!r}",
    lambda text: f"Result(text={text!a})",
    lambda text: repr(text.encode()),
]


def random_case(chance):
    """Some words, and a text in which a person reads them in a row."""
    words, text = chance.choices(_WORDS, k=chance.randint(1, 4)), ""
    for word in words:
        cut, colour = chance.randint(0, len(word)), chance.choice(_COLOURS) * (chance.random() < 0.3)
        text += chance.choice(_GAPS) + word[:cut] + colour + word[cut:]
    if "\\" not in text and chance.random() < 0.3:
        text = chance.choice([quote, html.escape])(text)
    for wrap in chance.choices(_WRAPPINGS, k=chance.randrange(4)):
        text = wrap(text)
    return words, text
