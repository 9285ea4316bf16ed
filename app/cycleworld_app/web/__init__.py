"""The Gradio playground."""
