"""`handrail export`, which writes the served model for other programs and checks what it wrote."""
