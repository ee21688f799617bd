"""`safetrain wrap`: runs an unedited checkout of edge-connect or vid2vid, with safetrain's training step."""
