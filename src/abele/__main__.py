from abele.cli import main

main()
