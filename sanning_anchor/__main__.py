from sanning_anchor.cli import main

main()
