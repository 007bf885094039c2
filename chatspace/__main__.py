from chatspace.cli import main

main()
