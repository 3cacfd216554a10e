from leaderlib.cli import main

raise SystemExit(main())
