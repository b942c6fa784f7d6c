"""Between text and tokens: the tokenizer, the chat template, and files of text."""
