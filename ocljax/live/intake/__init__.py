"""From a user's file to stored batches of rows and of late labels."""
