"""What the trainers' modules share: an output's files and rows, and the lines to print."""
