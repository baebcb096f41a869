from otx.cli.main import main

raise SystemExit(main())
