package errclass

import (
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAMessageFitsAProtocolWhateverItNames(t *testing.T) {
	classed := Of(errors.New("open /\xff"+strings.Repeat("x", 2*maxMessage)), TransferFailed)

	assert.True(t, strings.HasPrefix(classed.Message, "open /?x"))
	assert.Len(t, classed.Message, maxMessage)
	assert.Equal(t, classed, classed.Class.Errorf("%s", classed.Message))
}
