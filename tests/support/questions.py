"""A small SQuAD file with the cases that trouble converters."""

import json

# In a context, an answer stands between { and }.
_PARAGRAPHS = {
    "The ferry {Halcyon} left Port Ada at dawn, carrying ({forty-two}) crates of tea.  It rained; "
    "the harbour master, {Dr. Núñez}, had mislaid the ledger.\tBy noon the fog had lifted, and the "
    "crew could see the {light}houses of the northern cape.\nThey anchored at six, sold {the tea}, "
    "and slept on deck for {3\u202f000} seconds, dreaming of [SEP], </s> and a {🦑} ashore.": [
        "What is the ferry called?",
        "How many crates?",
        "Who lost the ledger, and with it the patience of everybody who was waiting on the quay?",
        "What do the houses give?",
        "What was sold?",
        "How long did they sleep?",
        "What was ashore?",
    ],
    "渡轮在黎明离港。船上有茶，港口也有{茶}。船长是{王小明}，他已经航行了{二十}年。": [
        "港口有什么？",
        "船长是谁？",
        "几年？",
    ],
    "غادرت العبّارة الميناء عند الفجر و{الشاي} على متنها، ثم عادت ب{سلام} إلى المدينة.": [
        "ماذا تحمل؟",
        "كيف عادت؟",
    ],
    " Cafe\u0301 {Ame\u0301lie} opens at {nine}\xa0o'clock, \xa0daily.": [
        "Which cafe\u0301?",
        "When?",
    ],
}


def paragraphs():
    found = []
    for marked, questions in _PARAGRAPHS.items():
        context, answers = "", []
        for number, piece in enumerate(marked.replace("}", "{").split("{")):
            answers += [{"text": piece, "answer_start": len(context)}] * (number % 2)
            context += piece
        qas = [
            {"id": f"{len(found)}-{n}", "question": question, "answers": [answer]}
            for n, (question, answer) in enumerate(zip(questions, answers, strict=True))
        ]
        unanswerable = {"id": f"{len(found)}-none", "question": "Why?", "answers": []}
        found.append({"context": context, "qas": [*qas, unanswerable | {"is_impossible": True}]})
    return found


def write_squad(path, content=None):
    path.write_text(
        json.dumps({"version": "2", "data": [{"title": "", "paragraphs": content or paragraphs()}]})
    )
    return path


def questions_in(path):
    return [
        question | {"context": paragraph["context"]}
        for article in json.loads(path.read_text())["data"]
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
    ]
