package cow

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/checkpoint/memory"
)

func TestPagesAreCopiedOnlyIfCRIUCouldNotFindThemInPlace(t *testing.T) {
	for name, c := range map[string]struct {
		pages  memory.Extents
		linked bool
	}{
		"in order, with gaps":     {memory.Extents{{Address: 100, Length: 2, Offset: 1}, {Address: 102, Length: 1, Offset: 7}}, true},
		"out of order":            {memory.Extents{{Address: 100, Length: 2, Offset: 5}, {Address: 200, Length: 1, Offset: 0}}, false},
		"below the size of a gap": {memory.Extents{{Address: 2, Length: 1, Offset: 8}}, false},
	} {
		t.Run(name, func(t *testing.T) {
			const content = "0123456789"
			dir := t.TempDir()
			from, to := filepath.Join(dir, "staged"), filepath.Join(dir, "pages")
			require.NoError(t, os.WriteFile(from, []byte(content), 0o600))
			staged, err := os.Open(from)
			require.NoError(t, err)
			defer func() { _ = staged.Close() }()

			runs, err := providePages(to, staged, c.pages)

			require.NoError(t, err)
			provided, err := os.ReadFile(to)
			require.NoError(t, err)
			assert.Equal(t, c.linked, string(provided) == content)
			for _, e := range c.pages {
				for ; runs[0].End <= e.Address; runs = runs[1:] {
					provided = provided[runs[0].End-runs[0].Start:]
				}
				assert.Equal(t, e.Address, runs[0].Start)
				assert.Equal(t, content[e.Offset:][:e.Length], string(provided[:e.Length]))
			}
		})
	}
}
