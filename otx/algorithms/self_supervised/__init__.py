"""Adapting a backbone to unlabelled images."""
