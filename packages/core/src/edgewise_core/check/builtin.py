"""The built-in samples. A model wrote them, and nothing is ever calibrated on them.

Each starts with another token, since a badly rounded model can collapse after some first tokens
and not after others.
"""

from edgewise_core.check.samples import Sample

_TEXTS = {
    "prose": [
        "Glaciers move because ice under its own weight behaves like a very stiff fluid. The "
        "middle of the stream travels faster than the edges, so a straight row of stakes planted "
        "in spring has bent into a curve by autumn.",
        "She had missed the last train, and the waiting room was locked. After a while the night "
        "porter came out with two cups of tea, set one on the bench beside her, and asked how far "
        "she still had to go.",
        "In the fifteenth century, printing spread from Mainz to more than two hundred towns. "
        "Books that had taken a scribe months to copy could now be made by the hundred, and their "
        "price fell within a generation.",
        '"We cannot promise a date," the council said on Tuesday, after engineers found cracks in '
        "two of the bridge's piers. Buses will use the northern road until the repairs are done.",
        "Dear Ms Okafor,\n\nThank you for your letter of 3 March. I am sorry that the parcel "
        "arrived damaged. We will send a new one this week, and you need not return the first.",
    ],
    "code": [
        'def median(values):\n    """Return the middle value of a list."""\n    ordered = '
        "sorted(values)\n    half = len(ordered) // 2\n    if len(ordered) % 2:\n        return "
        "ordered[half]\n    return (ordered[half - 1] + ordered[half]) / 2\n",
        "SELECT c.name, COUNT(*) AS orders\nFROM customers c\nJOIN orders o ON o.customer_id = "
        "c.id\nGROUP BY c.name\nORDER BY orders DESC\nLIMIT 10;",
    ],
    "arithmetic": [
        "48 chairs are set out in 6 equal rows, so each row has 48 / 6 = 8 chairs. If 2 more rows "
        "are added, there will be 8 * 8 = 64 chairs in all.",
    ],
    "other languages": [
        "Le marché ouvre à sept heures. On y trouve des légumes, du fromage et du pain frais, "
        "mais il faut arriver tôt.",
        "Morgen soll es den ganzen Tag regnen, deshalb bleiben wir zu Hause und spielen Karten.",
        "图书馆每天早上九点开门，星期一休息。",
    ],
}
_CHATS = [
    (
        "My tomato plants have yellow leaves at the bottom. Should I worry?",
        "Usually not. The lowest leaves are the oldest, and they turn yellow when the plant shades "
        "them or runs short of nitrogen. Remove them, water deeply twice a week, and add some "
        "fertiliser. If you see brown spots as well, it may be a disease.",
    ),
    (
        "How do I count the lines of a file in the shell?",
        "Use the `wc` command with the `-l` option:\n\n```bash\nwc -l notes.txt\n```\n\nIt prints "
        "the number of lines, followed by the name of the file.",
    ),
    (
        "A shirt costs $40 and is 15% off. What do I pay?",
        "First find the discount: 15% of $40 is 0.15 * 40 = $6. Then subtract it from the price: "
        "40 - 6 = 34. You pay $34.",
    ),
    (
        "Make this more polite: Send me the report now.",
        "Could you please send me the report as soon as you have a moment? I would be very "
        "grateful. Let me know if you need anything from me to finish it.",
    ),
]


def builtin_samples(*, chats: bool = True) -> list[Sample]:
    """Leave out the `chats` for a model with no template."""
    samples = [
        Sample(place=f"{kind} {number}", kind=kind, text=text)
        for kind, texts in _TEXTS.items()
        for number, text in enumerate(texts, 1)
    ]
    for number, (question, reply) in enumerate(_CHATS if chats else [], 1):
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        samples.append(Sample(place=f"chat {number}", kind="chat", messages=messages))
    return samples
