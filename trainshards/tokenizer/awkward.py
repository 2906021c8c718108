"""Texts on which two implementations of a tokenizer are likely to differ."""

AWKWARD_TEXTS = (
    *("", " ", "a  b   \n\n\n\t\tc \r\n" + " " * 23 + "d  ", "I'm it's WE'LL don’t 'd'LL"),
    *("12345678901 3.14e-10 ½²٣", "é e\u0301 ﬁ Å ǅ İß", "中文，日本語。한국어 ไทย العربية हिन्दी"),
    *("👩‍👩‍👧 🇫🇷\ufe0f", "\0\x01\x1c\x7f\x85\xa0\u2003\u2028\u200b\u3000\ufeff\ufffd"),
    *("\U0010ffff", "=" * 300 + "\n" + "ab" * 300, "x_y.z(a[0]+=b//c);<div>\\n</div>"),
)
