"""The beginnings from which a model writes its own calibration text.

Any first few of each list are varied, since a short calibration takes no more.
"""

# What a user says first, for a model with a chat template.
REQUESTS = (
    "Explain how vaccines train the immune system.",
    "A train leaves at 9:40 and covers 186 km at 72 km/h. When does it arrive? Show each step.",
    "Write a Python function that merges two sorted lists, with a few tests.",
    "Write a short story about a lighthouse keeper who gets an odd letter.",
    "I have rice, two eggs and half an onion. What can I cook tonight?",
    "Translate into French and German: The museum is closed on Mondays, but the garden stays open.",
    "Give me a JSON list of five countries with their capitals, areas and currencies.",
    "My manager keeps moving my deadlines. How should I bring it up? Draft an email.",
    "Solve 3x^2 - 14x + 8 = 0 and check the answers.",
    "Why did the Ottoman Empire decline? Give dates.",
    "How do I find the largest files under a directory in bash, and what does each flag do?",
    "hi! can you suggest a few films for a rainy weekend",
    "Compare renting and buying a home, in a table.",
    "Write a poem about the first frost.",
    "What is the difference between TCP and UDP?",
    "Plan three days in Kyoto on a small budget.",
)

# The starts of documents.
DOCUMENTS = (
    "The Battle of Lepanto was a naval engagement that took place on 7 October 1571, when",
    'import os\nimport re\nfrom pathlib import Path\n\n\nclass ConfigParser:\n    """',
    '"You should not have come back," said Margaret, without turning from the window. He',
    "#include <stdio.h>\n#include <stdlib.h>\n\nstatic int parse_header(const char *buf, size_t len,",
    "LONDON, March 12 - Shares in European banks fell 3.4% on Tuesday after",
    "export async function fetchOrders(client, { page = 1, limit = 50 } = {}) {\n",
    "Abstract. We study the effect of soil salinity on root growth in",
    "La ciudad de Valparaíso, situada en la costa central de Chile,",
    "def _resolve(self, name, default=None):\n        if name in self._cache:\n",
    "Her second album, released in 1998, reached number 14 on the",
    "## Installation\n\nThe package needs version 2.7 or later. To build it from source,",
    "Theorem 2.1. Let $f: [a, b] \\to \\mathbb{R}$ be continuous. Then",
    "package com.example.billing;\n\nimport java.util.List;\n\npublic final class Invoice {\n",
    "So I finally tried it last weekend, and honestly",
    "中国古代的四大发明对世界产生了深远的影响。",
    "CREATE TABLE customers (\n    id INTEGER PRIMARY KEY,\n",
    "7. Limitation of liability. To the extent permitted by law, neither party",
    "use std::collections::HashMap;\n\n#[derive(Debug, Clone)]\npub struct",
    "Die Geschichte der Eisenbahn in Deutschland beginnt",
    "The grey heron (Ardea cinerea) is a long-legged wading bird of",
    '<!DOCTYPE html>\n<html lang="en">\n<head>\n',
    "It was late in the autumn of that year when my uncle, who had long",
    "import numpy as np\n\n\ndef fit(x, y, steps=100):\n",
    "Manchester took the lead in the 23rd minute, when",
    "Patients with type 2 diabetes who were given",
    "#!/bin/sh\nset -eu\n\n# Back up",
    "Le gouvernement a annoncé mardi que",
    "Kant argues that a moral law must",
    "func (s *Server) handleLogin(w http.ResponseWriter, r *http.Request) {\n",
    "Москва расположена на",
    "Q: Why does my laptop get slower when it is hot?\nA:",
    "Preheat the oven to 180 °C. In a large bowl,",
)
