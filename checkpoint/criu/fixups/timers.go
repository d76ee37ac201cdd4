package fixups

import (
	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
)

// PrepareTimers corrects the timerfds that CRIU would restore wrongly.
func PrepareTimers(dir image.Dir) error { return image.Edit(dir.Find("files"), correctTimer) }

func correctTimer(file *fdinfo.FileEntry) bool {
	timer := file.Tfd
	if timer == nil {
		return false
	}
	idle := timer.GetVsec() == 0 && timer.GetVnsec() == 0
	// The kernel starts a periodic timer's next round only when it is read. Until then
	// it shows no time left, which CRIU takes for disarmed.
	if idle && timer.GetTicks() > 0 {
		timer.Vsec, timer.Vnsec = timer.Isec, timer.Insec
	}
	// CRIU makes the time left absolute by adding the clock's whole seconds. That
	// is up to a second early, and arms a timer that was not.
	if idle || timer.GetClockid() != unix.CLOCK_REALTIME {
		timer.SettimeFlags = new(uint32(0))
	}
	return true
}
