"""From files to a resumable stream of prompts."""
