package facade

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestNoTwoFilesAreShownAlike(t *testing.T) {
	const numbers = 12
	random := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		count := random.IntN(numbers)
		from, to := random.Perm(numbers), random.Perm(numbers)
		changes := permute(count, func(i int) (int, int) { return from[i], to[i] })
		shown := map[int]bool{}
		for i, number := range from {
			if changed, ok := changes[number]; ok {
				number = changed
			}
			if shown[number] = true; i < count {
				require.Equal(t, to[i], number)
			}
		}
		require.Len(t, shown, numbers)
	}
}
