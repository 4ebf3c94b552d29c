"""The beginnings from which a model writes its own calibration text. Their variety is what matters."""

TOPICS = (
    "a medieval battle", "a species of bird", "a film director", "a railway line", "a tropical storm", "a rock album",
    "a football season", "a video game", "an ancient poet", "a warship", "a cathedral", "an election", "a river",
    "a television episode", "a chemical element", "a court case", "a bank merger", "a vaccine trial", "a comet",
    "a bread recipe", "a mountain village", "a chess match", "a database", "a painter", "a tax reform", "a novel",
)  # fmt: skip

DOCUMENTS = (
    "An encyclopedia article on {topic}.\n\n",
    "The history of {topic}, with names and dates\n\n",
    "From our correspondent: news of {topic}\n\n",
    "Chapter 3\n\nShe had never cared for {topic}, but",
    "Abstract. We study {topic}",
    "Review: {topic}\n\nCritics",
    "Posted on the forum: has anyone here dealt with {topic}? I",
    '"""Tools for records of {topic}."""\n\nimport',
    "/* Simulates {topic}. */\n#include <",
    "# Notes on {topic}\n\n## Installation\n\n",
    "Problem 7 concerns {topic}. Let $x$ be",
    "TERMS AND CONDITIONS concerning {topic}\n\n1.",
    '{{"subject": "{topic}", "records": [',
    "Interview about {topic}\n\nQ:",
    "Biography. Best known for {topic},",
)

FOREIGN = ("Die Geschichte der Stadt", "Il était une fois", "El gobierno anunció que", "中国的历史", "История города")

REQUESTS = (
    "Explain {topic} to a student, in detail.",
    "Write a short story about {topic}.",
    "Write a program that keeps track of {topic}, and explain it.",
    "Make up an arithmetic problem about {topic}, and solve it step by step.",
    "Draft an email to a colleague about {topic}.",
    "List the main facts about {topic}, then summarize them in a table.",
)
