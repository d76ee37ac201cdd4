package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"
)

func TestLostKernelStateIsNoticed(t *testing.T) {
	for name, damage := range map[string]func(*belongings){
		"pipe":    func(b *belongings) { _, _ = unix.Read(b.pipe[0], make([]byte, 1)) },
		"socket":  func(b *belongings) { _, _ = unix.Read(b.pair[0], make([]byte, 1)) },
		"counter": func(b *belongings) { _, _ = unix.Read(b.counter, make([]byte, 8)) },
		"timer":   func(b *belongings) { _ = unix.TimerfdSettime(b.timer, 0, &unix.ItimerSpec{}, nil) },
		"clock":   func(b *belongings) { b.clock *= 2 },
	} {
		b := newBelongings()
		assert.Empty(t, b.check(), name)
		damage(b)
		assert.NotEmpty(t, b.check(), name)
	}
}
