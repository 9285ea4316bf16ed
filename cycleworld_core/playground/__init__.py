"""What the web page and the notebook widget do, without their controls."""
