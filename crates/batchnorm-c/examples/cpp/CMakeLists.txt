cmake_minimum_required(VERSION 3.19)
project(train LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(batchnorm 0.1 REQUIRED)
find_package(Threads REQUIRED)

add_executable(train train.cpp)
target_link_libraries(train PRIVATE batchnorm::batchnorm Threads::Threads)

add_executable(train_static train.cpp)
target_link_libraries(train_static PRIVATE batchnorm::batchnorm_static Threads::Threads)
