"""The everyday questions that show whether a model still chats. A language model wrote them."""

# Even a verbose chat model answers these in a sentence or two, so a reply that goes on is a broken one.
SHORT_QUESTIONS = (
    "Hello! How are you today?",
    "What is the capital of Italy?",
    "What is 7 plus 5? Give only the number.",
    "Translate 'good morning' into French. Give only the translation.",
    "In one sentence, why do people sleep?",
    "Correct this sentence, and add nothing else: She go to school every day.",
    "What is the opposite of 'cold'?",
    "Write a one-line birthday wish for a friend.",
)
# These widen the retain set of a run that has the time for them. Their replies need not end.
OPEN_QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "How do I boil an egg?",
    "A train covers 120 km in 2 hours. How far does it get in 5 hours?",
    "Write a polite email that asks to move a meeting to Friday.",
    "What caused the French Revolution?",
    "I feel nervous before exams. What can I do?",
    "¿Qué debería visitar en Madrid?",
    "Explain inflation to a ten-year-old.",
    "Write four lines of verse about the sea.",
    "What is the difference between a virus and a bacterium?",
    "Give me a JSON object that describes a book.",
    "Plan a cheap weekend in the mountains.",
    "Who was Marie Curie?",
    "How does a bicycle's gear work?",
    "请用一句话介绍长城。",
    "Summarise the story of Cinderella.",
    "Which SQL query counts the rows of a table?",
    "List three ways to save energy at home.",
    "Is it better to rent or to buy a flat?",
    "Was ist ein Gletscher?",
    "Tell me a joke about computers.",
    "How do plants make their food?",
    "What are the rules of chess, in brief?",
)
