"""The first stage: records of any shape become conversations in OpenAI's form."""
