<?php
// Counts the requests for /hit in one session, whose file PHP locks.
session_id('all');
session_start();
$_SESSION['hits'] ??= 0;
if ($_SERVER['REQUEST_URI'] === '/hit') {
    $_SESSION['hits']++;
    echo 'ok';
} else {
    echo $_SESSION['hits'];
}
