"""Chats: reading their messages, rendering them through a template, and finding the assistant's text."""
