"""What a user writes: expressions, functions, rules and formulas, and how they are traced and derived."""
