"""One device: choosing it and its precision, and what is known of its memory and speed."""
