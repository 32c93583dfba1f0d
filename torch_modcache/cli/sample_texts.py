"""Ordinary texts of several kinds. A precision is chosen on some, and its error is measured on the others."""

FOR_WARMING_UP = [
    "The ferry leaves the harbour at seven, and it takes about forty minutes to reach the island when the sea is calm.",
    "How do I reset my password?",
    "Revenue rose by 12% to $4.3 million in the third quarter, while the cost of shipping fell for the first time.",
    "def mean(values): return sum(values) / len(values)",
    "Plants turn light, water and carbon dioxide into sugar. They store some of it as starch in their roots, and "
    "draw on that store in spring, before their new leaves have grown large enough to feed them.",
    "Der Zug nach München hat heute zwanzig Minuten Verspätung.",
    "cheap hotels near the station",
]
FOR_CHECKING = [
    "Explain in two sentences why the sky is blue.",
    "My order arrived with a cracked screen. Can I send it back, and who pays for the postage?",
    "Write a function that counts the words in a file.",
    "What is 17 times 23?",
    "The committee met on 4 March and agreed to repair the bridge before winter. Two members voted against the plan, "
    "because they thought that a new bridge would cost less over thirty years.",
    "Simmer the lentils for twenty minutes, then stir in the spinach and season with lemon.",
    "La biblioteca cierra a las ocho los días laborables.",
    "symptoms of iron deficiency",
]
