"""`abele serve`: a model behind the OpenAI protocol."""
